"""What families share. It imports none of them.

| Module | Job |
|---|---|
| `contract`, `autograd` | What a family declares, and the Function that runs its kernels |
| `library` | The registered operators that a compiler sees |
| `checks`, `suites` | Which calls get a kernel, and how a family lists its test cases |
| `activations`, `kernels` | Shared arithmetic: in PyTorch, and on the device |
| `tiling`, `tiles` | Tiles for kernels that treat each channel alike: on the host, and on the device |
| `convolution` | What the families of convolutions share |
| `codegen` | Generated elementwise kernels |
"""
