"""Non-maximum suppression, for torchvision's detectors. Theirs visits the boxes one by one, while the host waits."""

from typing import Any

import torch
from torch import Tensor

from hotops.ops.core.contract import Op, optional
from hotops.ops.nms.candidates import Suppression
from hotops.ops.nms.plan import STEP, Args, Problem, problem_of
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import PYTORCH
from hotops.tuner.signature import Signature, near


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """`torchvision.ops.nms`, in float32. Empty boxes round the count up, so that few problems ever arise."""
    order = scores.detach().sort(stable=True, descending=True).indices
    ranked = torch.constant_pad_nd(boxes.detach().float().index_select(0, order), (0, 0, 0, -len(order) % STEP))
    return order.masked_select(NMS(ranked, threshold)[: len(order)])


class _Nms(Op[Problem]):
    """Tells which boxes are kept."""

    name, version, Args = "nms", 1, Args
    takes_images = False

    def reference(self, boxes: Tensor, threshold: float) -> Tensor:
        import torchvision

        scores = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
        kept = torchvision.ops.nms(boxes, scores, threshold)
        return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, kept, True)

    def exact(self, *args: Any) -> Tensor:
        """Which side of the threshold a tie falls on depends on the dtype."""
        return self.reference(args[0].float(), args[1])

    def problem(self, *args: Any) -> Problem:
        return problem_of(Args(*args))

    def candidates(self, problem: Problem) -> dict[str, Candidate]:
        return {"triton": Suppression(problem), PYTORCH: self.reference}

    def family(self, problem: Problem, signature: Signature) -> list[str]:
        return [f"~{near(problem.count)} boxes"]

    def made_realistic(self, args: Arguments) -> Arguments:
        """Whole numbers, whose areas are exact."""
        corners, sides = args[0].detach().split(2, 1)
        corners.mul_(len(corners) ** 0.5).round_()
        sides.abs_().mul_(4).round_().add_(corners + 12)
        return args


NMS = optional(_Nms())
