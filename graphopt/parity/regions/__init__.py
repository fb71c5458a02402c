"""Find the regions in which two models differ, and test each by itself."""
