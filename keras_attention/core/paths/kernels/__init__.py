"""The paths through a vendor's fused kernel: `cudnn` on JAX, `sdpa` and `flex` on torch."""
