"""What a step costs on real devices, and whether they work: `plan`, `bench` and `doctor`."""
