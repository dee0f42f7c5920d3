"""Trains a small language model with Hugging Face's Trainer under DDP, for as many steps as commands.py is told."""

import argparse
import tempfile

import ranks
import transformers
from commands import Commands, RandomTokens

VOCABULARY = 2048

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dp", type=int, required=True)
parser.add_argument("--family", choices=["llama", "mistral", "qwen2"], default="llama")
parser.add_argument("--microbatches", type=int, default=1)
parser.add_argument("--sequences", type=int, default=8, help="in each microbatch")
parser.add_argument("--length", type=int, default=1024)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--hidden", type=int, default=512)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--workers", type=int, default=0, help="the loader's; with none, the training thread loads")
args = parser.parse_args()
ranks.join()
commands = Commands()


class Obey(transformers.TrainerCallback):
    def on_train_begin(self, _args, _state, control, **_):
        control.should_training_stop = not commands.wait()

    def on_step_begin(self, _args, _state, _control, **_):
        commands.begin_step()

    def on_step_end(self, _args, _state, control, **_):
        control.should_training_stop = not commands.end_step()


config = transformers.AutoConfig.for_model(
    args.family,
    vocab_size=VOCABULARY,
    hidden_size=args.hidden,
    intermediate_size=3 * args.hidden,
    num_hidden_layers=args.layers,
    num_attention_heads=args.hidden // 64,
    num_key_value_heads=args.hidden // 64,
)
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=100_000,
        per_device_train_batch_size=args.sequences,
        gradient_accumulation_steps=args.microbatches,
        bf16=args.dtype == "bfloat16",
        dataloader_num_workers=args.workers,
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
        logging_steps=10,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    samples = RandomTokens(commands, args.microbatches * args.sequences, args.length, VOCABULARY)
    model = transformers.AutoModelForCausalLM.from_config(config)
    transformers.Trainer(model, settings, train_dataset=samples, callbacks=[Obey()]).train()
ranks.leave()
