"""The tokenizer that a run keeps, and so hands on to its forks, averages and exports."""

from yalm_jax.config.schema import Config
from yalm_jax.data.carried import Carried
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.inheritance import adopted, continued
from yalm_jax.data.tokenizer import Tokenizer, load_tokenizer
from yalm_jax.run.model_source import ModelSource
from yalm_jax.run.record import RunRecord


def run_tokenizer(config: Config, record: RunRecord, corpus: Corpus) -> Tokenizer:
    """The data's file, with what the model has carried so far and what this launch's data adds to that."""
    own: Tokenizer | None = None
    origin, carried = record.address, Carried()
    if record.steps:
        own = load_tokenizer(origin)
        carried = own.carried
    elif config.init.path:
        origin, start = config.init.path, ModelSource(config.init.path)
        own, carried = start.tokenizer, start.carried
    if own is None or own.content != corpus.tokenizer.content:
        return adopted(corpus.tokenizer, carried)
    fix = f"Make the token store with `yalm prepare --tokenizer {origin}`."
    return continued(own, corpus.tokenizer, bool(corpus.chat_stores), fix)
