"""OpenVINO's interface: `Core`, compiled models, infer requests, and the sessions that hold their state."""
