"""From the traces of steps to a profile: the bound, the traffic, the timeline and the diagnoses."""
