"""Which results may be shipped with hotops."""

from hotops.tuner.entry import Entry


def is_for_everyone(entry: Entry) -> bool:
    """Tuning weighs time alone, whereas the rule also fuses a training convolution to save its output's memory."""
    return not (entry.operator == "conv_batch_norm" and "training" in entry.problem)
