"""`unspool actions fit|encode|decode`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from unspool.actions import ActionCodec, BinCodec, FastCodec
from unspool.actions.checks import frame_rate
from unspool.actions.codec import Codec
from unspool.actions.recordings import Recording, data_files, read_recording, write_recording
from unspool.actions.report import Report
from unspool.actions.token_files import Encoded, read_tokens
from unspool.cli.display import say
from unspool.cli.flags import Encoding, read_numbers
from unspool.errors import InputError
from unspool.files import check_plot

_MOST_REFUSALS_SHOWN = 5

app = typer.Typer(help="Turn robot actions into tokens and back.", no_args_is_help=True)

Data = Annotated[
    list[Path],
    typer.Argument(help="Episodes: .npy, .npz, CSV, Excel or Parquet files, folders, or a LeRobot data set."),
]
Columns = Annotated[
    str | None, typer.Option(help="The axes: CSV columns or .npz arrays by name, or columns by number (q,grip or 1-7).")
]
Fps = Annotated[float | None, typer.Option(help="The data's frames per second, unless the file has them.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the motion and the error to this .png, .svg or .pdf.")]
CodecName = Annotated[str, typer.Option("--codec", help="A file from `fit`, a FAST folder, or `bins` for OpenVLA's.")]
Low = Annotated[str | None, typer.Option(help="For FAST and bins: what maps to -1; one number, or one for each axis.")]
High = Annotated[str | None, typer.Option(help="For FAST and bins: what maps to 1.")]


@app.command()
def fit(
    data: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The codec file to write.")],
    tolerance: Annotated[str, typer.Option(help="The largest error: one number, or one for each axis (0.01,0.02).")],
    fps: Fps = None,
    columns: Columns = None,
    absolute: Annotated[str | None, typer.Option(help="Axes coded by value, like grippers: names or numbers.")] = None,
    wrap: Annotated[str | None, typer.Option(help="Angles that wrap at ±π: names or numbers.")] = None,
    rate: Annotated[float | None, typer.Option(help="The codec's steps per second; by default the data's.")] = None,
    max_move: Annotated[str | None, typer.Option(help="The largest move in a step; 1.5 times any seen.")] = None,
    vocab_size: Annotated[int, typer.Option(help="The most ids that the codec may have.")] = 4096,
    holdout: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of episodes to leave out of the fit and report on.")
    ] = 0.0,
    plot: Plot = None,
    encoding: Encoding = None,
) -> None:
    """Learn a codec from episodes, and report its error and compression."""
    _check_outputs(output, plot, data)
    recording = _read(data, columns, encoding)
    fps = _fps(fps, recording.fps)
    names, fitted, held_out = recording.names, [], {}
    for index, episode in enumerate(recording.episodes):
        if int((index + 1) * holdout + 1e-9) > int(index * holdout + 1e-9):  # This spreads them evenly.
            held_out[index] = episode
        else:
            fitted.append(episode)
    if holdout and not held_out:
        raise InputError(f"--holdout {holdout:g} of {len(fitted)} episodes leaves none out")
    codec = ActionCodec.fit(
        fitted,
        fps=fps,
        tolerance=_numbers(tolerance, "--tolerance"),
        absolute=_axes(absolute, names),
        wrap=_axes(wrap, names),
        rate=rate,
        max_move=_numbers(max_move, "--max-move"),
        vocab_size=vocab_size,
        names=names,
    )
    codec.save(output)
    say(f"wrote {output}: {codec.vocab_size:,} ids at {codec.rate:g} Hz")
    judged = _within_limits(codec, held_out, fps)
    say("on the held-out episodes:" if judged else "on the episodes that it was fitted on (see --holdout):")
    judged = judged or fitted
    encoded = Encoded.of(codec, judged, fps, names, None)
    _show(Report(encoded.decode(codec), encoded.token_count, names, fps, judged, codec), plot)


@app.command()
def encode(
    data: Data,
    codec_name: CodecName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file of tokens to write.")],
    fps: Fps = None,
    columns: Columns = None,
    horizon: Annotated[int | None, typer.Option(min=1, help="Frames in a chunk; by default a whole episode.")] = None,
    low: Low = None,
    high: High = None,
    plot: Plot = None,
    encoding: Encoding = None,
) -> None:
    """Turn episodes into tokens, and report the error and compression."""
    _check_outputs(output, plot, data, codec_name)
    if output.suffix.lower() in (".npy", ".npz", ".csv"):
        raise InputError(f"tokens are written as JSON, with their chunks' starts and horizons: rename {output}")
    codec = _load_codec(codec_name, low, high)
    recording = _read(data, columns, encoding, codec.names)
    fps = _fps(fps, recording.fps, required=codec.rate is not None)
    names = recording.names or codec.names
    encoded = Encoded.of(codec, recording.episodes, fps, names, horizon)
    encoded.save(output)
    _show(Report(encoded.decode(codec), encoded.token_count, names, fps, recording.episodes, codec), plot)


@app.command()
def decode(
    tokens: Annotated[Path, typer.Argument(help="A file from `encode`, or one chunk's ids as .npy, JSON or text.")],
    codec_name: CodecName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy, .npz or .csv file to write.")],
    reference: Annotated[Path | None, typer.Option(help="The original episodes, to report the error.")] = None,
    columns: Columns = None,
    fps: Fps = None,
    start: Annotated[str | None, typer.Option(help="For bare ids: the state before the first frame.")] = None,
    horizon: Annotated[int | None, typer.Option(min=1, help="For bare ids: the number of frames.")] = None,
    dims: Annotated[int | None, typer.Option(min=1, help="For bare ids of FAST or bins: the number of axes.")] = None,
    low: Low = None,
    high: High = None,
    plot: Plot = None,
    encoding: Encoding = None,
) -> None:
    """Turn tokens back into actions."""
    _check_outputs(output, plot, [tokens, *([reference] if reference else [])], codec_name)
    codec = _load_codec(codec_name, low, high)
    content = read_tokens(tokens, encoding)
    if isinstance(content, Encoded):
        if (start, horizon, dims) != (None, None, None):
            raise InputError(f"--start, --horizon and --dims are for bare ids, and {tokens} has its own")
        fps = _fps(fps, content.fps, required=False)
        episodes, count, names = content.decode(codec), content.token_count, content.names
    else:
        fps = _fps(fps, None, required=codec.rate is not None)
        state = None if start is None else read_numbers(start, "--start")
        episodes = [codec.decode(content, fps=fps, start=state, horizon=horizon, dims=dims)]
        count, names = len(content), codec.names
    original = None if reference is None else _read([reference], columns, encoding, names).episodes
    report = Report(episodes, count, names, fps, original, codec)
    write_recording(output, Recording(episodes, names, fps))
    _show(report, plot)


def _read(paths: list[Path], columns: str | None, encoding: str | None, names: list[str] | None = None) -> Recording:
    recording = read_recording(paths, _items(columns), encoding).ordered_as(names)
    say(*recording.notes)
    return recording


def _within_limits(codec: Codec, held_out: dict[int, Any], fps: float | None) -> list[Any]:
    """The episodes that the codec can hold. That others are past its limits is a finding, and no failure of the fit."""
    fitting, refusals = [], []
    for index, episode in held_out.items():
        try:
            codec.encode(episode, fps=fps, start=episode[0])
            fitting.append(episode)
        except InputError as error:
            refusals.append(f"  episode {index}: {error}")
    if refusals:
        say(f"{len(refusals)} of {len(held_out)} held-out episodes are past the codec's limits, and are not counted:")
        say(*refusals[:_MOST_REFUSALS_SHOWN])
    return fitting


def _load_codec(name: str, low: str | None, high: str | None) -> Codec:
    if (low is None) != (high is None):
        raise InputError("--low and --high go together")
    bounds = {} if low is None else {"low": _numbers(low, "--low"), "high": _numbers(high, "--high")}
    if name == "bins":
        return BinCodec(**bounds)
    if Path(name).is_dir() and not Path(name, "action_codec.json").exists():
        return FastCodec.load(name, **bounds)
    if bounds:
        raise InputError("--low and --high are for FAST and bins; a fitted codec takes actions in their own units")
    return ActionCodec.load(name)


def _fps(given: float | None, stored: float | None, *, required: bool = True) -> float | None:
    if given is None:
        if stored is None and required:
            raise InputError("--fps is missing: give the data's frames per second, which is never guessed")
        return stored
    if stored is not None and abs(given - stored) > 1e-6 * stored:  # A file may hold 29.97 as float32.
        raise InputError(f"--fps is {given:g}, but the file says {stored:g}")
    return frame_rate(given, "--fps")


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _axes(text: str | None, names: list[str] | None) -> list[int | str]:
    return [int(a) if a.removeprefix("-").isdecimal() and a not in (names or ()) else a for a in _items(text)]


def _numbers(text: str | None, flag: str) -> Any:
    """One number for all axes, or a list with one for each."""
    if text is None:
        return None
    numbers = read_numbers(text, flag)
    return numbers[0] if len(numbers) == 1 else numbers


def _check_outputs(output: Path, plot: Path | None, data: list[Path], codec_name: str | None = None) -> None:
    if plot is not None:
        check_plot(plot)
    inputs = [file for path in data for file in data_files(path)]
    if codec_name is not None:
        inputs += [Path(codec_name), *Path(codec_name).glob("*.json")]
    if output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is an input, and would be overwritten")


def _show(report: Report, plot: Path | None) -> None:
    say(*str(report).splitlines())
    if plot is not None:
        report.plot(plot)
