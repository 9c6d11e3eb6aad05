"""A training step beside its model's capture with `backward=True`."""

import torch
import transformers

from pytest_graphsnap import capture

from .timing import interleaved, row


def run() -> bool:
    sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=8, num_attention_heads=4, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(1024, (2, 32))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 100, 10_000)

    def step(ids: torch.Tensor) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    whole, joint = interleaved(
        [lambda: capture(step, ids).code, lambda: capture(model, inputs, backward=True).code], 5
    )
    label = "Llama of 8 layers: a step over backward=True"
    return row(label, whole / joint, "<= 1.5", whole <= 1.5 * joint)
