"""Running lowered models: their buffers, their bound launches, their state, and OpenVINO's request API."""
