"""One training step in each of three libraries. Keywords plant a regression or a refactor."""

import lightning
import peft
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator

from tests.training.loops import BATCH, model

IDS = torch.arange(16).view(2, 8)


def with_trainer(folder, lora=(), **settings):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **dict(lora)})
    net = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    settings = {"weight_decay": 0.1, "warmup_steps": 100, "max_steps": 1000, **quiet, **settings}
    arguments = transformers.TrainingArguments(folder, **settings)

    class OneStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    def step(ids):
        rows = [{"input_ids": row, "labels": row} for row in ids]
        transformers.Trainer(net, arguments, train_dataset=rows, callbacks=[OneStep()]).train()

    return step, IDS


class Regressor(lightning.LightningModule):
    def __init__(self, interval="step", frozen=0, logs=False, **settings):
        super().__init__()
        self.net, self.settings = model(), settings
        self.interval, self.frozen, self.logs = interval, frozen, logs

    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.net[self.frozen :].parameters(), **self.settings)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def with_lightning(folder, trainer=(), **settings):
    module = Regressor(**settings)
    trainer = {"gradient_clip_val": 1.0, "barebones": True, **dict(trainer)}

    def step(x, y):
        options = {"accelerator": "cpu", "default_root_dir": folder, **trainer}
        lightning.Trainer(max_steps=1, **options).fit(
            module, torch.utils.data.DataLoader([(x, y)] * 4, batch_size=None)
        )

    return step, BATCH


def with_accelerate(folder, actions="backward clip step schedule zero", parts=2, **settings):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=parts)
    net, total = model(), settings.pop("total", 1000)
    optimizer = torch.optim.AdamW(net.parameters(), **settings)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 100, total)
    net, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    calls = {
        "backward": accelerator.backward,
        "plain_backward": torch.Tensor.backward,
        "clip": lambda _: (
            accelerator.sync_gradients and accelerator.clip_grad_norm_(net.parameters(), 1.0)
        ),
        "step": lambda _: optimizer.step(),
        "schedule": lambda _: scheduler.step(),
        "zero": lambda _: optimizer.zero_grad(),
        "log": lambda loss: accelerator.print(loss.item()),
    }

    def step(x, y):
        for part, target in zip(x.chunk(2), y.chunk(2)):
            with accelerator.accumulate(net):
                loss = F.mse_loss(net(part), target)
                for action in actions.split():
                    calls[action](loss)

    return step, BATCH
