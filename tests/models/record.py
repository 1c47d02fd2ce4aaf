"""Records what transformers and sentence-transformers give for the generated checkpoints."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.models import pipelines, tiny


def _output(kind, folder, architecture):
    ids, real, types = (torch.tensor(x).long() for x in tiny.batch(architecture))
    options = {"token_type_ids": types} if architecture == "bert" else {}
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    with torch.no_grad():
        return model(ids, attention_mask=real, output_hidden_states=True, **options)


def _outputs(new_folder):
    real = tiny.REAL[..., None]
    for name in tiny.CONFIGS:
        kind = "CausalLM" if name == "gpt2" else "MaskedLM"
        output = _output(kind, tiny.write(new_folder(), name), name)
        yield f"{name}.hidden", output.hidden_states[-1].numpy() * real
        yield f"{name}.logits", output.logits.numpy() * real
        for task in tiny.TASKS:
            output = _output(task, tiny.write_classifier(new_folder(), name, task), name)
            logits = output.logits if "logits" in output else torch.stack(output[:2], dim=-1)
            yield f"{name}.{task}", logits.numpy() * (real if logits.ndim == 3 else True)
    for name in pipelines.EMBEDDERS:
        model = SentenceTransformer(str(pipelines.write_embedder(new_folder(), name)))
        yield f"embed.{name}", model.encode(pipelines.TEXTS)
    for name in pipelines.SCORERS:
        model = CrossEncoder(str(pipelines.write_scorer(new_folder(), name)))
        yield f"score.{name}", model.predict(pipelines.PAIRS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        np.savez(tiny.RECORDED, **dict(_outputs(lambda: Path(tempfile.mkdtemp(dir=root)))))
