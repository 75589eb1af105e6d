"""Where episodes come from: the simulator and Gymnasium."""
