"""Batch norm over the joined batch of several ranks.

Every implementation sends what `nn.SyncBatchNorm` sends, so each rank may choose for itself, and none waits in vain.
"""
