"""What Intel's GPU compiler makes of our kernels. Nothing is timed: see docs/intel.md."""
