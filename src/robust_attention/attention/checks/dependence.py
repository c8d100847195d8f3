"""What an output must not depend on. Inputs are changed and outputs compared, since gradients miss detached paths."""

import torch
from torch import Tensor

from robust_attention.attention.checks.probe import BATCH, Fault, Inputs, NotFinite, Probe, as_leaves, call, gradients
from robust_attention.errors import UserError
from robust_attention.seeding import seeded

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


def _loss(probe: Probe, inputs: Inputs, mask: Tensor | None = None, seed: int = 0) -> Tensor | None:
    variant = probe.variant()
    with seeded(seed):
        return call(variant, inputs, mask, probe.dropout).auxiliary_loss


def _loss_looks_ahead(probe: Probe, later: Tensor) -> bool:
    """Whether later keys and values change the direction in which the auxiliary loss moves an earlier query."""
    if probe.has_state:  # A chain's layers share one q, and their losses may scale it differently.
        probe = probe.at(layer=probe.plan.layers[0])

    def direction(changes: Inputs) -> Tensor | None:
        inputs = as_leaves(probe.inputs() | {name: changes[name] for name in ("k", "v")})
        loss = _loss(probe, inputs)
        gradient = None if loss is None else gradients(loss, inputs)["q"]
        if gradient is None or not gradient.isfinite().all():
            return None
        early = gradient.transpose(1, 2)[~later]
        return early / early.norm() if early.norm() > 1e-12 else None

    before = direction(probe.inputs())
    if before is None:
        return False
    after = map(direction, _changed(probe, later))
    # A loss of a mean over tokens may scale the gradient, and change its sign.
    return any(one is not None and probe.differ(one * (one * before).sum().sign(), before, 1000) for one in after)


def _sees(probe: Probe, token: int) -> bool:
    """Whether the last token's output moves with that token's value."""
    inputs = probe.inputs()
    changed = inputs | {"v": inputs["v"].clone()}
    changed["v"][:, :, token] += 1000 * probe.scale
    return not torch.equal(probe.output(changed)[:, :, -1], probe.output(inputs)[:, :, -1])


def future(probe: Probe) -> list[str]:
    if not probe.site.causal:
        return []
    tokens = probe.site.tokens
    for start in (1, tokens // 3, tokens // 2, tokens - 1):
        later = (torch.arange(tokens) >= start).expand(BATCH, -1)
        if _moves(probe, later, None) or _moves(probe, later, probe.padding()):
            raise Fault(
                f"Outputs before token {start} change with the tokens from there on. Where site.causal is set, "
                "mask the attention, and take each statistic from the prefix alone"
            )
    if _loss_looks_ahead(probe, (torch.arange(tokens) >= tokens // 2).expand(BATCH, -1)):
        raise Fault(
            "The auxiliary loss teaches a token's query about later tokens. Where site.causal is set, "
            "take each token's term from its prefix alone"
        )
    # At large scales a softmax may give a token no weight at all.
    if probe.scale > 0.1 or probe.dropout or _sees(probe, tokens - 1) or not _sees(probe, 0):
        return []
    if not _sees(probe, tokens - 2) and all(_sees(probe, token) for token in range(tokens // 2)):
        raise Fault(
            "A token sees earlier ones, but neither itself nor the one before it. With extra keys in front, "
            "line the last query up with the last key, as ops.softmax_attention does"
        )
    return ["In a causal layer, a token does not see its own value."]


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
    probe = probe.on_text()
    if probe.refusal():  # Images have no padding.
        return []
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
    loss = _loss(probe, inputs, mask)
    if loss is not None and not loss.isfinite():
        raise NotFinite("The auxiliary loss is not finite with padding. Leave padded tokens out of it")
    others = (_loss(probe, changed, mask) for changed in _changed(probe, mask))
    if loss is not None and any(other is None or probe.differ(other, loss) for other in others):
        raise Fault("The auxiliary loss changes with what lies at padding. Leave padded tokens out of it")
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
