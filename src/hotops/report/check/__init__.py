"""`hotops check`.

`plan` orders the items. `supervisor` gives them to a `worker` process, which a kernel may kill, and that runs `probes`
and `trials`. `summary` prints their `findings`, under the `system`'s facts.
"""
