"""Run a model in onnxruntime or PyTorch, in a process of its own, and know what each runtime takes."""
