"""The parts that models are made of. They compute through `Kernels` alone."""
