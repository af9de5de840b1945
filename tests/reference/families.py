"""Real kinds of model, small and with random weights. Each gives `CLASSES` scores for a row.

None has dropout, since devices draw different numbers, nor a ReLU or a maximum, whose gradients
could jump on a difference in rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn

ROWS, LENGTH, WIDTH, WORDS, CLASSES = 8, 5, 8, 16, 3


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.second(self.norm(self.first(x)).tanh()).tanh())


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.Conv2d(4, 4, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, CLASSES),
    ).to(memory_format=torch.channels_last)


class Recurrent(nn.Module):
    """Its layer has an `_apply` of its own, and weak references to its weights."""

    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0, "gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.encoder(x).mean(1))


def from_transformers(architecture, head, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=2 * LENGTH,
        initializer_range=0.2,  # With the default, the scores would hardly depend on the weights.
        bos_token_id=1,
        eos_token_id=2,
        **options,
    )
    return getattr(transformers, architecture + head)(config)


def bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return from_transformers(
        "Bert", "ForSequenceClassification", intermediate_size=8, num_labels=CLASSES, **no_dropout
    )


def gpt2():
    return from_transformers("GPT2", "LMHeadModel", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def llama():
    return from_transformers("Llama", "ForCausalLM", intermediate_size=8)


def lora():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def numbers(*shape):
    return lambda: torch.randn(ROWS, *shape)


def words():
    return torch.randint(3, WORDS, (ROWS, LENGTH))


def next_word(model, x):
    return model(x).logits[:, -1, :CLASSES]


@dataclass(frozen=True)
class Family:
    model: Callable
    inputs: Callable
    #: The name of a layer that is called once in each pass, with a tensor, and has a `weight`.
    layer: str
    scores: Callable = lambda model, x: model(x)

    def batch(self, step=0):
        return {
            "x": self.inputs(),
            "y": torch.randperm(ROWS) % CLASSES,
            "step": torch.tensor(step),
        }


FAMILIES = {
    "tied": Family(Tied, numbers(WIDTH), "second"),
    "convolutional": Family(convolutional, numbers(2, LENGTH, LENGTH), "3"),
    "gru": Family(lambda: Recurrent(nn.GRU), numbers(LENGTH, WIDTH), "head"),
    "lstm": Family(lambda: Recurrent(nn.LSTM), numbers(LENGTH, WIDTH), "head"),
    "encoder": Family(Encoder, numbers(LENGTH, WIDTH), "head"),
    "bert": Family(bert, words, "classifier", lambda model, x: model(x).logits),
    "gpt2": Family(gpt2, words, "lm_head", next_word),
    "llama": Family(llama, words, "model.layers.0.mlp.up_proj", next_word),
    "lora": Family(
        lora, words, "base_model.model.model.layers.0.self_attn.v_proj.lora_B.default", next_word
    ),
}
