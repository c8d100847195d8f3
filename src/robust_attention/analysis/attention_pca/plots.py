"""An attention-based PCA experiment as one picture."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def picture(result: Mapping[str, Any]) -> bytes:
    curves, theory, problem = result["curves"], result["closed_form"], result["problem"]
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    alignment, risk, norm, distance = figure.subplots(2, 2).flat
    tokens = f"Wishart with n = {problem['wishart']}" if problem["wishart"] else "Gaussian"
    figure.suptitle(
        f"{problem['attention']} attention, {tokens}, λ = {problem['lam']:g}, prompt length {problem['prompt_length']}"
    )
    figure.supxlabel(f"The closed forms were {result['formulas']}.", fontsize=8)

    steps = np.array(curves["step"][1:])
    for axes, name in ((alignment, "alignment"), (risk, "risk"), (norm, "norm")):
        axes.semilogx(steps, np.array(curves[name]).T[1:], color="C0", lw=1, alpha=0.6)[0].set_label("training")
        axes.set(xlabel="step", ylabel="|cos| with the principal axis" if name == "alignment" else name)
        if name in theory:
            label = "closed form" + ("" if theory["applies"] == "exactly" else ", infinite prompt")
            axes.axhline(theory[name], color="black", ls="--", lw=1, label=label)
    oja = alignment.semilogx(steps, np.array(curves["oja_alignment"]).T[1:], color="C1", ls=":", lw=1.2)
    oja[0].set_label("Oja's flow, from the same starts")

    lengths, squared, margin = (np.array([one[key] for one in result["distances"]]) for key in result["distances"][0])
    distance.errorbar(lengths, squared, margin, fmt="o-", ms=3, label="sampled, with 95% intervals")
    distance.loglog(
        lengths,
        squared[0] * lengths[0] / lengths,
        color="black",
        ls="--",
        lw=1,
        label="∝ 1 / length, linear attention's rate",
    )
    distance.set(xlabel="prompt length", ylabel="mean ‖finite − infinite output‖²")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()
