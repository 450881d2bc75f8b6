"""Results as pictures. Needs the extra `[plot]`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from tokenloom.bench.ceilings import Ceilings
from tokenloom.bench.kernel_bench import KernelTiming
from tokenloom.bench.sweep import Point, Sweep
from tokenloom.bench.workloads import Measurement
from tokenloom.core.errors import TokenloomError
from tokenloom.kernels.op import Cost

_Point = tuple[str, float, float, float]  # a label, FLOPs, bytes, seconds


def plot_kernels(path: Path, title: str, timings: Sequence[KernelTiming], ceilings: Ceilings) -> None:
    figure = Figure((8, 5), layout="constrained")
    points = [(f"{t.op}: {t.kernel}", t.flops, t.bytes, t.p50_seconds) for t in timings if t.p50_seconds]
    _roofline(figure.subplots(), points, ceilings)
    _save(figure, title, path)


def plot_choices(path: Path, title: str, costs: Sequence[tuple[str, Cost]], ceilings: Ceilings) -> None:
    """Where each shape's limit lies on the roofline, under the name of the kernel that gets it."""
    figure = Figure((8, 5), layout="constrained")
    points = [(label, c.flops, c.moved_bytes, ceilings.floor(c, True)) for label, c in costs if c.moved_bytes]
    _roofline(figure.subplots(), points, ceilings)
    _save(figure, title, path)


def plot_errors(path: Path, title: str, worst: dict[str, float]) -> None:
    """Each kernel's worst error, over what is allowed. Bars end at twice that."""
    figure = Figure((8, 1.2 + 0.25 * len(worst)), layout="constrained")
    axes, errors = figure.subplots(), worst.values()
    bars = axes.barh(list(worst), [min(e, 2) * 100 for e in errors], color=["C0" if e <= 1 else "C3" for e in errors])
    axes.bar_label(bars, [f" {error:.0%}" for error in errors])
    axes.axvline(100, color="black", linestyle="--")
    axes.set(xlabel="worst error, in % of the allowed", xlim=(0, 230))
    _save(figure, title, path)


def plot_workloads(path: Path, title: str, measurements: Sequence[Measurement], ceilings: Ceilings | None) -> None:
    figure = Figure((10 if ceilings else 5.5, 4), layout="constrained")
    panels = figure.subplots(1, 2 if ceilings else 1, squeeze=False)[0]
    _speed_per_user(panels[0], measurements)
    if ceilings:
        _roofline(
            panels[1], [(m.target, m.limit.flops, m.limit.bytes, m.seconds) for m in measurements if m.limit], ceilings
        )
    _save(figure, title, path)


def plot_sweep(path: Path, title: str, sweep: Sweep) -> None:
    """For decoding and for prefill: the time, beside its limit, and the share of the limit."""
    phases = [phase for phase in ("decode", "prefill") if any(point.phase == phase for point in sweep.points)]
    figure = Figure((10, 0.4 + 3.4 * len(phases)), layout="constrained")
    for phase, (times, shares) in zip(phases, figure.subplots(len(phases), 2, squeeze=False), strict=True):
        curves = defaultdict(list)
        for point in sweep.points:
            if point.phase == phase:
                curves[f"context {point.context:,}" if phase == "decode" else "one prompt"].append(point)
        for label, points in curves.items():
            sizes = [_swept_size(point) for point in points]
            [line] = times.plot(sizes, [point.seconds * 1e3 for point in points], marker="o", markersize=4, label=label)
            limits = [point.seconds * point.share_of_limit * 1e3 for point in points]
            times.plot(sizes, limits, color=line.get_color(), linestyle="--", linewidth=1)
            shares.plot(sizes, [point.share_of_limit for point in points], marker="o", markersize=4)
        if marked := [point for points in curves.values() for point in points if sweep.slower_than(point)]:
            sizes, milliseconds = [_swept_size(point) for point in marked], [point.seconds * 1e3 for point in marked]
            times.plot(sizes, milliseconds, "ro", markersize=12, fillstyle="none", label="slower than a larger point")
        times.set(yscale="log", ylabel=f"ms a {'step' if phase == 'decode' else 'prefill'} (dashed: the limit)")
        times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        times.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        times.legend(fontsize=8)
        shares.set(ylabel="share of the limit", ylim=(0, max(1, shares.get_ylim()[1])))
        shares.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (times, shares):
            axes.set_xscale("log", base=2)
            axes.set_xlabel("users" if phase == "decode" else "prompt tokens")
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    _save(figure, title, path)


def _swept_size(point: Point) -> int:
    return point.users if point.phase == "decode" else point.context


def plot_start(path: Path, title: str, seconds: dict[str, float]) -> None:
    figure = Figure((5.5, 2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([f"{state} kernel cache" for state in seconds], list(seconds.values())), fmt=" %.1f")
    axes.set_xlabel("seconds from launch to the first token")
    _save(figure, title, path)


def _speed_per_user(axes: Axes, measurements: Sequence[Measurement]) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for m in measurements:
        curves[m.target][m.workload.users] = m.output_tokens_per_second
        if m.share_of_limit:
            curves["the limit"][m.workload.users] = m.output_tokens_per_second / m.share_of_limit
    for label, totals in curves.items():
        users = sorted(totals)
        style = {"color": "black", "linestyle": "--", "marker": "."} if label == "the limit" else {"marker": "o"}
        axes.plot([totals[n] / n for n in users], [totals[n] for n in users], label=label, **style)  # type: ignore[arg-type]
    for users_count, total in curves[measurements[0].target].items():
        axes.annotate(f"{users_count} ", (total / users_count, total), ha="right", va="top", fontsize=8)
    axes.set(xlabel="tokens a second, each user", ylabel="tokens a second, in all", xlim=(0, None), ylim=(0, None))
    axes.legend()


def _roofline(axes: Axes, points: Iterable[_Point], ceilings: Ceilings) -> None:
    series = defaultdict(list)
    for label, flops, moved, seconds in points:
        flops = flops or moved  # work with no matrix arithmetic is drawn at one operation a byte
        series[label].append((flops / moved, flops / seconds / 1e12))
    ridge = ceilings.flops_per_second / ceilings.read_bytes_per_second
    intensities = [x for dots in series.values() for x, _ in dots]
    corners = [min([ridge, *intensities]) / 2, ridge, max([ridge, *intensities]) * 2]
    axes.loglog(
        corners, [min(x, ridge) * ceilings.read_bytes_per_second / 1e12 for x in corners], "k--", label="the limit"
    )
    for index, (label, dots) in enumerate(series.items()):
        axes.loglog(*zip(*dots, strict=True), "os^Dv"[index // 10 % 5], label=label)  # ten colours for each marker
    axes.set(xlabel="FLOPs a byte", ylabel="TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if len(series) > 8:
        axes.legend(fontsize=6, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(series) // 36)
    else:
        axes.legend(fontsize=8)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise TokenloomError(f"{path} cannot be written: {error}") from None
