"""Synthetic tissue for clear slices, as densities from air (0) to soft tissue (1)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from covidnets.training.augment.draws import Draws
from covidnets.training.augment.hosts import Hosts
from covidnets.training.augment.planes import bell, blotches, grid, sample, somewhere, turned

# Shares of the canvas's height.
_MASS_RADII, _LARGEST_NODULE = (0.04, 0.15), 0.06
_BANDS = 0.35  # of masses, which are drawn out like scars and collapsed lobules
# Places, from -1 to 1 across both lungs. The diaphragm rises into the front and middle of a lung,
# clear of the chest wall, where a haze would be ground glass.
_DOME_Y, _DOME_X, _DOME_RADII, _DOME_REACH = (-0.4, 0.2), (0.42, 0.64), (0.16, 0.36), 0.92
_BEHIND_DOME, _BESIDE_HILUM = 0.3, 0.45
_FLUID_LEVELS = 0.25, 0.85


def dome(hosts: Hosts, rows: Tensor, draws: Draws) -> Tensor:
    """The top of the diaphragm, which is no disease. The lower it is cut, the sharper its edge."""
    places, x = hosts.places(rows), draws.uniform(*_DOME_X)
    middle = torch.cat([draws.uniform(*_DOME_Y), torch.where(draws.chance(0.5), x, -x)], 1)
    along, across = turned(places - middle, draws.uniform(-0.5, 0.5))
    radius = draws.uniform(*_DOME_RADII).minimum(_DOME_REACH - x)
    inside = radius - (along / draws.scale(1.1, 1.8)).hypot(across)
    inside = inside + radius * draws.sometimes(0.12) * blotches(places, 0.12, draws)
    inside = inside + draws.sometimes(0.012) * blotches(places, 0.025, draws)
    return (inside / draws.scale(0.005, 0.035)).sigmoid() * draws.uniform(0.5, 2.5).clamp(max=1)


def mass(hosts: Hosts, rows: Tensor, textures: Tensor, spots: Tensor, draws: Draws) -> Tensor:
    """A nodule, mass or band, whose edge has the texture round `spots` in real lesions."""
    radius = draws.scale(*_MASS_RADII)
    stretch = torch.where(draws.chance(_BANDS), draws.scale(1, 4), 1)
    unlike_a_dome = (radius < _LARGEST_NODULE) | (stretch > 2)
    middle = somewhere(_room(hosts, rows, unlike_a_dome[:, 0]), draws)
    along, across = turned(grid(textures) - middle, draws.uniform(0, 2 * math.pi))
    texture = sample(textures, spots + torch.cat([across, along], 1))
    across = across + draws.uniform(-1.5, 1.5) * along**2
    core = bell((along / radius / stretch) ** 2 + (across / radius * stretch) ** 2)
    density = ((core * (0.55 + texture) - 0.35) * draws.uniform(2, 6)).clamp(0, 1)
    return F.avg_pool2d(density, 3, 1, 1)


def airless_part(hosts: Hosts, rows: Tensor, draws: Draws) -> Tensor:
    """An effusion, which lies smooth at the back, or a ragged, consolidated part of one lung."""
    fluid, lungs, depths = draws.chance(0.4), hosts.lungs(rows), hosts.places(rows)[:, 0]
    low = lungs & (depths > _FLUID_LEVELS[0]) & (depths < _FLUID_LEVELS[1])
    edge = somewhere(torch.where(fluid[:, 0], low, _room(hosts, rows)), draws)
    y, x = grid(lungs)
    side = edge[:, 1:].sign()
    both = fluid & draws.chance(0.4)
    x = torch.where(both, x.abs() * side, x)
    points = torch.cat([y.expand_as(x), x], 1)
    outwards = edge[:, 1:].atan2(edge[:, :1])
    angle = torch.where(fluid, draws.uniform(-0.3, 0.3), outwards + draws.uniform(-0.7, 0.7))
    along, across = turned(points - edge, angle)
    # Fluid climbs the chest wall, and a lobe narrows towards the hilum.
    beyond = along + torch.where(
        fluid, draws.uniform(0, 2.2) * across**2, -draws.uniform(0.1, 1.2) * across.abs()
    )
    rough = torch.where(fluid, draws.sometimes(0.005), draws.uniform(0.003, 0.02))
    beyond = beyond + rough * (blotches(lungs, 0.1, draws) + blotches(lungs, 0.025, draws) / 2)
    beyond = beyond.minimum(x * side)
    bronchi = (blotches(lungs, 0.02, draws) - draws.uniform(1.2, 3)).clamp(0, 0.8) * ~fluid
    return (beyond / draws.scale(0.002, 0.008)).sigmoid() * (1 - bronchi)


def _room(hosts: Hosts, rows: Tensor, unlike_a_dome: Tensor | bool = False) -> Tensor:
    """The lung in which solid tissue cannot be the aorta, a hilum or the diaphragm."""
    y, x = hosts.places(rows).unbind(1)
    clear_of_dome = (y > _BEHIND_DOME) | ~hosts.are_basal(rows) | unlike_a_dome
    return hosts.lungs(rows) & (x.abs() > _BESIDE_HILUM) & clear_of_dome
