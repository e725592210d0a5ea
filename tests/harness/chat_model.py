"""A tiny Llama that can be chatted with, and needs no download. Its answers are random text.

Each character is one token, so an answer that is sent back has the tokens that were generated.
"""

import string

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from harness.tiny_models import make_model

CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_chat_model(folder):
    vocabulary = {character: number for number, character in enumerate(CHARACTERS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, clean_up_tokenization_spaces=False
    ).save_pretrained(folder)
    no_specials = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return make_model(
        folder, "llama", vocab_size=len(vocabulary), num_hidden_layers=2, **no_specials
    )
