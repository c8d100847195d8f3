"""`suites.corruptions.generator=torch`, against the library."""

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from torchvision.transforms.functional import pil_to_tensor

from robust_attention.robustness.corruptions import generators
from robust_attention.robustness.corruptions.definitions import DEFINITIONS, glass_sources
from robust_attention.robustness.corruptions.draws import Draws
from robust_attention.robustness.corruptions.generators import Corrupt, CorruptBatch, runs_in_torch
from tests.commands import mistake, records, run, suites
from tests.layouts import picture

DETERMINISTIC = ("defocus_blur", "gaussian_blur", "zoom_blur", "brightness", "contrast", "saturate", "pixelate")
RANDOM = sorted(DEFINITIONS.keys() - DETERMINISTIC)


def photograph(size, seed=0):
    """With grain, and a black, a grey and a white patch."""
    grain = torch.randint(0, 50, (3, size[1], size[0]), generator=torch.Generator().manual_seed(seed))
    pixels = (0.8 * pil_to_tensor(picture(seed, size)) + grain).byte()
    pixels[:, :4, :4], pixels[:, :4, 4:8], pixels[:, :4, 8:12] = 0, 120, 255
    return pixels


@pytest.mark.parametrize("name", DETERMINISTIC)
@pytest.mark.parametrize("size", [(64, 64), (83, 47), (20, 13)])
def test_a_deterministic_corruption_is_the_librarys(name, size, device):
    pixels = photograph(size)
    for severity in range(1, 6):
        (found,) = CorruptBatch(name, severity, 0)(pixels[None].to(device), [0]).cpu()
        assert (found.float() - Corrupt(name, severity, 0)(pixels, 0)).abs().mean() < 0.5


def statistics(corrupted, pixels):
    """Of each image: how bright it is, how far from the original, and how rough along each side."""
    x = corrupted.float()
    return torch.stack([one.abs().mean((1, 2, 3)) for one in (x, x - pixels, x.diff(dim=2), x.diff(dim=3))], 1)


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_corruption_has_the_librarys_statistics(name, device):
    pixels, count = photograph((56, 40)), 24
    for severity in (one for one in range(1, 6) if runs_in_torch(name, one)):
        batch = CorruptBatch(name, severity, 0)(pixels.expand(count, -1, -1, -1).to(device), list(range(count)))
        found = statistics(batch.cpu(), pixels)
        expected = statistics(torch.stack([Corrupt(name, severity, 0)(pixels, at) for at in range(count)]), pixels)
        error = ((found.var(0) + expected.var(0)) / count).sqrt()
        assert ((found.mean(0) - expected.mean(0)).abs() <= 4 * error + 0.05).all(), severity


@pytest.mark.parametrize("name", RANDOM)
def test_an_images_draws_depend_on_the_seed_and_its_index_alone(name, monkeypatch):
    pixels = photograph((40, 36)).expand(5, -1, -1, -1).clone()
    before, together = pixels.clone(), CorruptBatch(name, 5, 0)(pixels, [3, 1, 4, 15, 9])
    assert torch.equal(pixels, before)
    monkeypatch.setattr(generators, "_PIXELS_ON_A_CPU", 1)
    torch.manual_seed(1)
    np.random.seed(1)
    assert (CorruptBatch(name, 5, 0)(pixels[:2], [15, 1]).float() - together[[3, 1]]).abs().mean() < 0.01
    assert not torch.equal(together[0], together[1])
    assert not torch.equal(together[:1], CorruptBatch(name, 5, 1)(pixels[:1], [3]))


def test_the_draws_are_normal_and_independent(device):
    draws = Draws([0, 1, 2**32 - 1], device)
    found = torch.cat([draws.normal(20_000), draws.normal(20_000)]).cpu()
    assert kstest(found.flatten().numpy(), "norm").pvalue > 0.01
    neighbours = torch.cat([found[:, 1:], found[:, :-1]])
    assert (torch.corrcoef(neighbours) - torch.eye(12)).abs().max() < 0.03


@pytest.mark.parametrize("reach", [1, 4])
def test_glass_blurs_sweep_is_the_pixel_by_pixel_loop(reach):
    height, width, generator = 21, 30, torch.Generator().manual_seed(0)
    down, right = torch.randint(-reach, reach, (2, 1, height - 2 * reach, width - 2 * reach), generator=generator)
    places = torch.arange(height * width).view(height, width)
    for row in range(height - reach, reach, -1):
        for column in range(width - reach, reach, -1):
            at = 0, row - reach - 1, column - reach - 1
            places[row, column] = places[row + down[at], column + right[at]]
    assert torch.equal(glass_sources(down, right, reach)[0], places.flatten())


def test_the_protocol_names_the_generator_and_only_the_librarys_cells_are_shared(trained_run):
    words = "suite=corruptions", "suites.corruptions.corruptions=[impulse_noise,jpeg_compression]"
    words += "suites.corruptions.samples=40", f"checkpoint={trained_run}", "data.workers=0"
    run("eval", *words, run_dir="a")
    assert "5 scored, 6 already done" in run("eval", *words, "suites.corruptions.generator=torch", run_dir="a")
    assert [one["protocol"]["generated_by"].startswith("torch") for one in records("a")] == [False, True]
    run("eval", *words, "suites.corruptions.generator=torch", batch_size=7, run_dir="b")
    assert suites("a")["corruptions"]["cells"] == suites("b")["corruptions"]["cells"]
    assert "choose from library, torch" in mistake("eval", *words, "suites.corruptions.generator=kornia")
