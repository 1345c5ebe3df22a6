"""Dynamo as a library: one function in, its graph and its guards out. Importing any module here loads Dynamo.

| Module | Job |
|---|---|
| `frames` | Traces one call of one function, and leaves nothing changed in the process |
| `known` | The values and calls that a trace reproduces exactly |
| `rules` | Has Dynamo break the graph at everything else |
| `gaps` | Where Dynamo's model of containers, numbers and text differs from Python |
| `opaque` | Values that a trace may only pass on |
| `tensors` | Corrections to the nodes that Dynamo makes, and to their fake values |
| `warners` | Calls whose warnings must come from the program's own frame |
| `shortcuts`, `fakes`, `likeness` | Less work for Dynamo, to the same result |
| `changes` | What Dynamo's guards miss, and what changes too often to be guarded |
| `fast_guard` | Passes the guards of a model that is as it was, in a fraction of the time |
| `breaks` | Where and why a graph broke |
| `routing` | Lets hotops see the calls that untraced Python makes |

Dynamo's frame-evaluation hook is not used. It keeps graphs and verdicts on the program's own code objects, where they
outlive the model and meet those of `torch.compile`, and it rewinds `random` under other threads.
"""
