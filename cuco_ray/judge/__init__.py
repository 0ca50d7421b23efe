"""The parts of judging that the GPU and the simulator share."""
