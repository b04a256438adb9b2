// Builds only where the driver loads PTX for sm_90a, as hopper.cl needs.

kernel void probe(void) { asm volatile("/*sm_90a wgmma.fence.sync.aligned; sm_90a*/"); }
