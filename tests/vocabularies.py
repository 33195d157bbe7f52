"""Small tokenizers of each kind, built from transformers' own classes."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import BertTokenizer, ByT5Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast, T5Tokenizer

from tests.models import scripted_model

LETTERS = string.ascii_letters + string.digits + string.punctuation
_MERGES = "▁ ▁,▁▁ ▁▁,▁ w,▁w e,▁w a,l k,▁wa lk,e d,▁ ed,▁walk ed,▁ .,▁ h,o m,om e,▁h ome,p a,s s,pa ss,▁ pass,▁ a"
_CORPUS = ["we walk home. we walked, didn't we?", "def f():\n    pass\n\n", "é 日本語 🙂 a"] * 3


def llama(**settings):
    """SentencePiece's BPE: a space before the text, and bytes for what it does not know."""
    merges = [tuple(pair.split()) for pair in _MERGES.split(",")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS, *map("".join, merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocab, merges=merges, **{"add_bos_token": True} | settings)


def legacy_llama():
    """As older files state it: a normaliser puts a space after every special token too."""
    core = Tokenizer.from_str(llama().backend_tokenizer.to_str())
    core.pre_tokenizer = None
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def metaspace():
    """T5's unigram model, which ends a text with its EOS."""
    pieces = ["▁", *LETTERS, "▁we", "▁walk", "ed", "▁ed", "▁home", "▁.", "▁a", "▁walked"]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in pieces)]
    return T5Tokenizer(vocab=vocab, extra_ids=0)


def byte_level(prefix_space=False):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    trainer.show_progress = False
    core.train_from_iterator(_CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def word_piece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *("##" + one for one in string.ascii_lowercase)]
    pieces += ["we", "walk", "##ed", "ed", "home", "do", "not", "n't", "'s"]
    return BertTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, clean_up_tokenization_spaces=True)


def word_ends():
    """GPT-1's kind, which marks where a word ends."""
    core = Tokenizer(models.BPE(end_of_word_suffix="</w>", unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], end_of_word_suffix="</w>", show_progress=False)
    core.train_from_iterator(_CORPUS, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


KINDS = {
    "llama": llama,
    "legacy_llama": legacy_llama,
    "metaspace": metaspace,
    "byte_level": byte_level,
    "spaced_byte_level": lambda: byte_level(prefix_space=True),
    "word_piece": word_piece,
    "word_ends": word_ends,
    "python_bytes": lambda: ByT5Tokenizer(extra_ids=0),
}


def saying(tokenizer, prompt, pieces):
    """A model that most likely says `pieces`, which are tokens or their ids, after `prompt`."""
    ids = [one if isinstance(one, int) else tokenizer.convert_tokens_to_ids(one) for one in pieces]
    before = len(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
    return scripted_model([0] * (before - 1) + ids, len(tokenizer))
