"""Programs on other people's libraries give the same bits in a third of their peak."""

import pytest
import torch
from cards import REAL
from torch import nn

pytestmark = pytest.mark.gpu
#: Widths are multiplied by this, since a real allocator deals in 20 MiB.
WIDE = 6 if REAL else 1


def weights(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


def language_model(layers):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=128 * WIDE,
        intermediate_size=256 * WIDE,
        num_hidden_layers=layers,
        num_attention_heads=4,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def test_generate_with_sampling(same_when_paged):
    def program():
        model = language_model(16).eval().cuda()
        prompt = torch.randint(512, (2, 24)).cuda()
        options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(prompt, max_new_tokens=6, pad_token_id=0, **options)
        return output.sequences.cpu(), [each.cpu() for each in output.logits]

    same_when_paged(program)


@pytest.mark.parametrize("optimiser", ["adamw_torch", "adamw_torch_fused"])
def test_trainer_and_its_saved_model(same_when_paged, tmp_path, optimiser):
    transformers = pytest.importorskip("transformers")

    def program():
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (16, 32))]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim=optimiser,
            report_to=[],
            save_steps=3,
            disable_tqdm=True,
        )
        arguments._n_gpu = 1
        trainer = transformers.Trainer(language_model(6), arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
        state = torch.load(tmp_path / "checkpoint-3" / "optimizer.pt", map_location="cpu")
        return loss, weights(trainer.model), weights(saved), state["state"]

    same_when_paged(program)


def test_lora_with_recomputed_activations_and_autocast(same_when_paged):
    peft = pytest.importorskip("peft")

    def program():
        model = language_model(12)
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules=["q_proj", "up_proj"])
        model = peft.get_peft_model(model, config).cuda().train()
        optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
        for ids in torch.randint(512, (3, 2, 32)).cuda():
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return weights(model)

    same_when_paged(program)


def test_lightning(same_when_paged, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Encoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(128 * WIDE, 4, 256 * WIDE, batch_first=True)
            self.layers = nn.TransformerEncoder(layer, 6)

        def training_step(self, batch):
            return (self.layers(batch) - batch.flip(1)).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def program():
        model = Encoder()
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=1,
            plugins=lightning.fabric.plugins.environments.LightningEnvironment(),
            max_epochs=1,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(12, 32, 128 * WIDE), 4))
        return weights(model)

    same_when_paged(program)


def test_diffusion_pipeline(same_when_paged):
    diffusers = pytest.importorskip("diffusers")

    def program():
        unet = diffusers.UNet2DModel(
            sample_size=16,
            block_out_channels=(32 * WIDE, 64 * WIDE),
            layers_per_block=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).to("cuda")
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(batch_size=2, num_inference_steps=3, output_type="np").images.tolist()

    same_when_paged(program)


def train(model, batches, optimiser):
    for batch in batches:
        output = model(batch.cuda())
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return weights(model)


def test_conv_net_with_batch_norm(same_when_paged):
    def program():
        width = 16 * WIDE
        blocks = [
            nn.Sequential(nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU(True))
            for _ in range(12)
        ]
        model = nn.Sequential(*blocks, nn.Dropout2d()).cuda()
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return train(model, torch.randn(3, 8 * WIDE, width, 32, 32), optimiser)

    same_when_paged(program)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_nets(same_when_paged, kind):
    class Stack(nn.Module):
        """cuDNN runs each `kind` as one operator, on one storage of weights."""

        def __init__(self):
            super().__init__()
            width = 96 * WIDE
            self.layers = nn.ModuleList(kind(width, width, 2, dropout=0.2) for _ in range(6))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)[0]
            return x

    def program():
        model = Stack().cuda()
        batches = torch.randn(2, 6, 48, 96 * WIDE)
        return train(model, batches, torch.optim.RMSprop(model.parameters()))

    same_when_paged(program)
