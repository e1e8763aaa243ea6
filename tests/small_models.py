"""Checkpoints with random weights, saved by transformers."""

from llama_text import word_splitters
from support import need_module

TEXT = "The 12 ferries crossed the fjord, and the café's lights went out one by one. " * 2
SIDE = 40  # five patches, which windows of three do not divide
SAM = {
    "vision_config": {
        "image_size": SIDE,
        "patch_size": 8,
        "window_size": 3,
        "global_attn_indexes": [1],
        "hidden_size": 32,
        "mlp_dim": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "output_channels": 32,
        "num_pos_feats": 16,
    },
    "prompt_encoder_config": {"image_size": SIDE, "patch_size": 8, "hidden_size": 32},
    "mask_decoder_config": {"hidden_size": 32, "mlp_dim": 48, "num_attention_heads": 2},
}


def save_sam(folder):
    need_module("sam_peer").save_random_model(folder, **SAM)
    return folder


def save_llama(folder):
    torch, transformers, tokenizers = map(need_module, ("torch", "transformers", "tokenizers"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = word_splitters()["smollm"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<a>", "<b>", "<end>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
