"""Move a model's arithmetic between float32 and the half-precision types. Start at `steps.py`.

`--dtype` measures the values (`calibration`), lists the nodes that must keep float32 (`hazards`), adds to
them if a trial run is too far off (`trials`), chooses among the rest (`placement`), and converts (`narrow`).
`--compute-at-float` goes the other way. Both change types through `retype`.
"""
