"""Plot one cepstral coefficient of one speaker, and three density models of it.

    python recipes/compare_densities.py SPEAKER_DIRECTORY --out densities.png

A single Gaussian is smooth but unimodal. A VQ codebook fits any shape, but is piecewise constant. A
mixture is smooth and fits any shape. About 30 s of speech is enough.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from sklearn.cluster import KMeans

import speakerid as sid
from speakerid.data.recordings import read_recordings
from speakerid.evaluation.mixture_plots import draw_density, draw_histogram
from speakerid.evaluation.plots import SERIES_COLORS, create_figure
from speakerid.files import check_output


def draw_codebook(axes: Axes, values: np.ndarray, codeword_count: int) -> None:
    """Draw the codewords of `values` (n,), and the mean density in each Voronoi cell."""
    kmeans = KMeans(codeword_count, n_init=5, random_state=0).fit(values[:, None])
    codewords = np.sort(kmeans.cluster_centers_[:, 0])
    midpoints = (codewords[1:] + codewords[:-1]) / 2
    edges = np.concatenate([[values.min()], midpoints, [values.max()]])
    density, _ = np.histogram(values, edges, density=True)
    axes.stairs(density, edges, color="black", linewidth=1.2)
    axes.vlines(codewords, 0, density, SERIES_COLORS[0], linewidth=1)
    axes.plot(codewords, density, "o", color=SERIES_COLORS[0], markersize=4)


def plot_densities(data: list[Path], coefficient: int, components: int, out: Path) -> None:
    """Plot a histogram and three density models of one cepstral `coefficient` to `out`."""
    recordings = read_recordings(data)
    check_output(out, [*data, *(recording.path for recording in recordings)])
    frontend = sid.Frontend(normalization="none")
    frames = np.concatenate([frontend.read(recording) for recording in recordings])
    if not 0 <= coefficient < frames.shape[1]:
        raise sid.SpeakerIdError(
            f"--coefficient must be from 0 to {frames.shape[1] - 1}, not {coefficient}"
        )
    values = frames[:, coefficient].astype(float)

    single_gaussian = sid.GaussianMixture(1).fit(values[:, None])
    mixture = sid.GaussianMixture(components, tol=1e-4, random_state=0).fit(values[:, None])

    titles = [
        f"(a) Histogram of {len(values):,} frames",
        "(b) One Gaussian",
        f"(c) A VQ codebook of {components} words",
        f"(d) A mixture of {components} Gaussians",
    ]
    with create_figure(out, 8.5, 5.6, grid=False) as figure:
        panels = figure.subplots(2, 2, sharex=True, sharey=True).ravel()
        for axes, title in zip(panels, titles, strict=True):
            limits = draw_histogram(axes, values)
            axes.set_title(title, loc="left", fontsize=11)
            axes.set(xlabel=f"Cepstral coefficient {coefficient}", ylabel="Density")
            axes.label_outer()
        draw_density(panels[1], single_gaussian.mixture_, limits)
        draw_codebook(panels[2], values, components)
        draw_density(panels[3], mixture.mixture_, limits)
    print(f"wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+", help="one speaker's files or directory")
    parser.add_argument(
        "--coefficient", type=int, default=1, help="index of the cepstral coefficient (default: 1)"
    )
    parser.add_argument(
        "--components", type=int, default=10, help="number of Gaussians and codewords (default: 10)"
    )
    parser.add_argument("--out", type=Path, default=Path("densities.png"), help="PNG, SVG or PDF")
    try:
        plot_densities(**vars(parser.parse_args()))
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
