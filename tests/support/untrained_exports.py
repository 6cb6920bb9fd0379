"""Exports that are made without training, and calls of them as the server makes them."""

import asyncio
import contextlib

import keras
import pyarrow as pa
from keras import layers

from tensorkiln.data.columns.profile import Profile
from tensorkiln.model.inputs import assembler
from tensorkiln.model.saved_model.export import export_model
from tensorkiln.serve.batching import Batcher, PendingCall
from tensorkiln.serve.limits import Limits
from tensorkiln.serve.versions import Versions
from tensorkiln.storage import Folder
from tensorkiln.train.settings import Columns
from tensorkiln.train.setup.inputs.wiring import make_recipe


def exported(model, folder, batch_size=None, **columns):
    """As `fit` exports, but with no training."""
    profile = Profile.of(pa.record_batch({name: pa.array(list(values)) for name, values in columns.items()}))
    recipe = make_recipe(model, profile, Columns(None, None, None, {}, {}, None), lambda: model, print)
    export_model(model, recipe, assembler(recipe, None), [], batch_size, {}).copy_into(folder)
    return folder


def served(folder, *requests):
    """The answers to requests that arrive together."""
    signature = Versions(Folder(folder)).newest.model.signature(None)

    async def ask_all():
        with contextlib.closing(Batcher(Limits())) as batcher:
            calls = (PendingCall(signature, inputs, tuple(signature.outputs)) for inputs in requests)
            return await asyncio.gather(*map(batcher.result_of, calls))

    return asyncio.run(ask_all())


def of_texts(masks, *last):
    words = layers.TextVectorization(vocabulary=list("abcd"))
    vectors = layers.Embedding(6, 3, mask_zero=masks, embeddings_initializer="he_normal")
    return keras.Sequential([keras.Input((), dtype="string", name="t"), words, vectors, *last])
