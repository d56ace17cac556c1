"""The kernels made of a framework's own operators, which run on any device."""
