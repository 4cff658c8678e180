"""Implementations without quasisum, tuned for speed.

No baseline validates its input, floors a probability, guards against underflow or computes a
certificate. Compilation and the conversion of input to lists or device arrays are not timed.
"""
