"""What an output must not depend on. Inputs are changed and outputs compared, since gradients miss detached paths."""

import torch
from torch import Tensor

from robust_attention.attention.checks.probe import BATCH, Fault, Inputs, NotFinite, Probe, call, seeded
from robust_attention.errors import UserError

# Far above and far below the others, so that a maximum moves as surely as a mean or a minimum does.
_FACTORS = (5.0, 0.01)


def _changed(probe: Probe, where: Tensor) -> list[Inputs]:
    """The inputs with other values where `where`, [B, N], is true."""
    inputs, others = probe.inputs(), probe.inputs(seed=1)
    return [
        {
            name: torch.where(where[:, None, :, None], factor * (others[name] + probe.scale), inputs[name])
            for name in inputs
        }
        for factor in _FACTORS
    ]


def _moves(probe: Probe, where: Tensor, mask: Tensor | None) -> bool:
    """Whether changing some tokens moves the output of any other real token."""
    watched = ~where if mask is None else ~where & ~mask
    before = probe.output(probe.inputs(), mask).transpose(1, 2)[watched]
    if not before.isfinite().all():
        return False  # Nothing can be compared, and the padding check reports it.
    after = (probe.output(changed, mask).transpose(1, 2)[watched] for changed in _changed(probe, where))
    return any(probe.differ(one, before) for one in after)


def future(probe: Probe) -> None:
    if not probe.site.causal:
        return
    tokens = probe.site.tokens
    for start in (1, tokens // 3, tokens // 2, tokens - 1):
        later = (torch.arange(tokens) >= start).expand(BATCH, -1)
        if _moves(probe, later, None) or _moves(probe, later, probe.padding()):
            raise Fault(
                f"Outputs before token {start} change with the tokens from there on. Where site.causal is set, "
                "mask the attention, and take each statistic from the prefix alone"
            )


def batch(probe: Probe) -> list[str]:
    for sample in (0, BATCH - 1):
        mates = (torch.arange(BATCH) != sample)[:, None].expand(-1, probe.site.tokens)
        if _moves(probe, mates, None) or _moves(probe, mates, probe.padding()):
            raise Fault("A sample's output changes with its batch-mates. Take no statistic over dimension 0")
    if probe.training:
        return []
    variant, fresh = probe.variant(), probe.output(probe.inputs())
    with torch.no_grad():
        call(variant, probe.inputs(seed=1))
        with seeded():
            again = call(variant, probe.inputs()).output
    if probe.differ(again, fresh):
        raise Fault("An output changes with the batch before it. In evaluation, keep nothing from call to call")
    if probe.differ(probe.output(probe.inputs(), seed=1), fresh):
        return ["It draws random numbers in evaluation, so its scores will vary, and may hide gradients."]
    return []


def padding(probe: Probe) -> list[str]:
    mask, inputs = probe.padding(), probe.inputs()
    padded = probe.output(inputs, mask)
    if not padded.isfinite().all():
        raise NotFinite(
            "Outputs are not finite with padding. Give zeros for a row that has nothing to attend to, "
            "as ops.attention_weights does"
        )
    if _moves(probe, mask, mask):
        raise Fault(
            "Real tokens' outputs change with what lies at padding. Pass context.key_padding_mask on, "
            "and leave padding out of every statistic"
        )
    if probe.differ(probe.output(inputs, mask, seed=1), padded):
        return []  # It draws random numbers, which another length would change.
    length = int((~mask[0]).sum())
    try:
        alone = probe.output({name: tensor[:1, :, :length] for name, tensor in inputs.items()})
    except UserError:
        return ["It takes a fixed number of tokens unless it is causal."]
    if probe.differ(padded[:1, :, :length], alone, slack=100):
        raise Fault("A padded sample's output differs from its output alone. Count only real tokens in a mean")
    return []
