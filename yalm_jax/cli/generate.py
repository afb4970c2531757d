from pathlib import Path
from typing import Annotated

import typer

from yalm_jax.cli.data import Encoding
from yalm_jax.cli.model_options import BatchSize, Mesh, Plugins, Precision, Step, VocabFile, parse_mesh
from yalm_jax.errors import require
from yalm_jax.registry import import_plugins

MAX_SAMPLES = 10_000_000


def generate(
    model: Annotated[
        str | None, typer.Argument(help="A run folder, a model folder, a history, or hf://ORG/NAME.")
    ] = None,
    load: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    step: Step = None,
    prompt: Annotated[str | None, typer.Option(help="Continue this text, and print it.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer in the model's chat template, with its own sampling.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="The system prompt of a chat.")] = None,
    sample_input_file: Annotated[Path | None, typer.Option(help="Continue each of these JSON lines.")] = None,
    sample_output_file: Annotated[
        Path | None, typer.Option(help="For their rows.  [default: INPUT.out]")
    ] = None,
    sample_context_field: Annotated[str, typer.Option(help="The field that holds the prompt.")] = "prefix",
    sample_generated_field: Annotated[str, typer.Option(help="The field for the continuation.")] = "suffix",
    encoding: Encoding = None,
    num_samples: Annotated[int, typer.Option(help="Write this many texts, with no prompt.")] = 0,
    genfile: Annotated[Path | None, typer.Option(help="For their rows.  [default: standard output]")] = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="Always take the most likely token.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Divides the logits.  [default: 1]")] = None,
    top_k: Annotated[
        int | None, typer.Option("--top-k", "--top_k", help="Keep this many tokens.  [default: 0, for all]")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option("--top-p", "--top_p", help="Keep this much probability.  [default: 0, for all]"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the random draws.")] = 1234,
    seq_length: Annotated[
        int | None, typer.Option(help="The most tokens, with the prompt's.  [default: the model's]")
    ] = None,
    out_seq_length: Annotated[int, typer.Option(help="The most new tokens.")] = 1024,
    recompute: Annotated[bool, typer.Option("--recompute", help="Do not cache keys and values.")] = False,
    batch_size: BatchSize = 8,
    precision: Precision = "auto",
    mesh: Mesh = None,
    vocab_file: VocabFile = None,
    plugins: Plugins = None,
) -> None:
    """Generate text. Without a prompt, a file or a number of samples, it asks for prompts."""
    require((model is None) != (load is None), "Name one model, either first or with --load.")
    require(
        0 <= num_samples <= MAX_SAMPLES, f"--num-samples must be from 0 to {MAX_SAMPLES}, not {num_samples}."
    )
    require(
        [prompt, sample_input_file, num_samples or None].count(None) >= 2,
        "Give only one of --prompt, --sample-input-file and --num-samples.",
    )
    require(sample_input_file or not sample_output_file, "--sample-output-file needs --sample-input-file.")
    require(num_samples or not genfile, "--genfile needs --num-samples.")
    require(not (chat and num_samples), "--chat answers prompts, and --num-samples has none. Give only one.")
    import_plugins(plugins)
    from yalm_jax.convert.history.model import open_model
    from yalm_jax.data.prepare.documents import Reader
    from yalm_jax.infer import modes
    from yalm_jax.infer.generate import Generator, Settings
    from yalm_jax.infer.sharded_model import ShardedModel
    from yalm_jax.parallel.compiler import use_compilation_cache

    settings = Settings(
        greedy=greedy or None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        seq_length=seq_length,
        out_seq_length=out_seq_length,
        batch_size=batch_size,
        recompute=recompute,
        chat=chat,
        system=system,
    )
    use_compilation_cache()
    source = open_model(str(model or load), step)
    weights = source.weights(step)
    sharded = ShardedModel(source, precision, parse_mesh(mesh), vocab_file, step)
    tokenizer = sharded.require_tokenizer()
    require(
        tokenizer.chat_template or not chat,
        f"{source.address} has no chat template. Leave out --chat, or train it on conversations.",
    )

    def ready() -> Generator:  # as late as may be, since a large model takes minutes to load
        sharded.fill(weights)
        return Generator(sharded)

    if sample_input_file:
        reader = Reader(sample_context_field, encoding, field_flag="--sample-context-field")
        modes.continue_file(
            ready, settings, sample_input_file, sample_output_file, reader, sample_generated_field
        )
    elif num_samples:
        modes.write_samples(ready, settings, num_samples, genfile)
    elif prompt is not None:
        modes.show_continuation(ready(), settings, prompt)
    else:
        modes.converse(ready(), settings)
