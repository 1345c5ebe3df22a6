"""Each traced graph whose calls repeat is recorded on the device, forward and backward, and replayed.

| Module | Job |
|---|---|
| `cache` | When to record, which recording serves a call, and when to drop one |
| `headroom` | The model's arenas, and whether the program has room beside them |
| `segment` | What can be told from the graph alone: its inputs' roles, its obstacles, whether replay pays |
| `views` | Outputs that share memory, made outside the recording |
| `breaks` | Which tensors pass from one graph to the next without a copy |
| `usage` | How the program differentiates a call, as seen on plain steps |
| `stages` | Where backward is cut, so that the program's autograd sees what it would without hotops |
| `recording` | One kind of call: its `forward` with those cuts and without its `draws`, and its usual `backward` |
| `playback` | One replayed call: its `copies`, and its nodes in the program's autograd |
| `bridge` | Any other backward, run eagerly through the recording's own autograd graph |
"""
