"""The optimizers (arms) and models that the study compares, as overrides for the trainer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arm:
    overrides: str  # may hold {beta1}, and {nesterov} for the gamma that gives Nesterov momentum
    gpt: tuple[float, float]  # the rate and beta1 at which the search starts on this model
    llama: tuple[float, float] | None = None  # the same for both Llamas, if it differs
    # If set, the AdamW groups keep this beta1, and the search changes only that of the matrices.
    adamw_beta1: float | None = None

    def start(self, model: str) -> tuple[float, float]:
        lr, beta1 = self.llama if model != "gpt" and self.llama else self.gpt
        return lr / 2 if model == "wide_llama" else lr, beta1


def _nesterov(overrides: str) -> Arm:
    """Returns an arm with Nesterov momentum. Its embeddings keep a higher beta1 of their own."""
    return Arm(overrides, (0.032, 0.8), (0.016, 0.8), adamw_beta1=0.95)


_WITHOUT_MARS = (
    "optimizer=mars_normuon optimizer.gamma={nesterov} optimizer.correct_first_step=true"
)
ARMS = {
    "adamw": Arm("optimizer=adamw", (0.002, 0.9), (0.004, 0.9)),
    "muon": _nesterov("optimizer=muon optimizer.momentum={beta1}"),
    "mars_normuon": Arm("optimizer=mars_normuon", (0.032, 0.9), (0.016, 0.9)),
    "normuon": _nesterov(_WITHOUT_MARS),
    "normuon_unsplit": _nesterov(f"{_WITHOUT_MARS} optimizer.split_fused=false"),
    "muon_split": _nesterov(f"{_WITHOUT_MARS} optimizer.mars_type=muon"),
    "mars": Arm("optimizer=mars", (0.002, 0.9)),
    "mars_muon": Arm("optimizer=mars_muon", (0.032, 0.8)),
    "mars_gamma0": Arm("optimizer=mars optimizer.gamma=0 optimizer.betas=[0.9,0.95]", (0.002, 0.9)),
    "mars_bf16_state": Arm("optimizer=mars optimizer.state_dtype=bfloat16", (0.002, 0.9)),
    "mars_exact": Arm("optimizer=mars optimizer.exact=true", (0.004, 0.9)),
    "mars_lion": Arm("optimizer=mars_lion", (0.0005, 0.9)),
}

MODELS = {
    "gpt": "model.width=96 optimizer.weight_decay=0.1",  # on the Llamas, Muon prefers its own 0.01
    "llama": "model=tiny_llama",
    "wide_llama": (
        "model=tiny_llama model.config.hidden_size=288 model.config.intermediate_size=800"
    ),
}
_ON_BOTH = ["muon", "mars_normuon", "normuon", "adamw"]
DEFAULT_ARMS = {
    "gpt": [*_ON_BOTH, "normuon_unsplit", "muon_split", "mars", "mars_muon"],
    "llama": _ON_BOTH,  # it has no fused weight to split
    "wide_llama": _ON_BOTH[:2],
}

SIZE = "steps=500 batch_size=16 eval.every=100 eval.sequences=256"
# One rank, and for all the same global clip and no decay of the embeddings.
FIXED = (
    "strategy=ddp optimizer.max_grad_norm=1.0 optimizer.decay_embeddings=false "
    "checkpoint.keep=0 log.progress=false"
)


@dataclass(frozen=True)
class Run:
    model: str
    arm: str
    lr: float
    beta1: float
    seed: int

    @property
    def key(self) -> str:
        """Returns the name of this arm and model in the results."""
        return self.arm if self.model == "gpt" else f"{self.model}-{self.arm}"

    @property
    def name(self) -> str:
        return f"{self.key}-lr{self.lr:g}-beta{self.beta1:g}-seed{self.seed}"

    def overrides(self, extra: list[str]) -> list[str]:
        arm = ARMS[self.arm].overrides.format(beta1=self.beta1, nesterov=round(1 - self.beta1, 9))
        own = f"{SIZE} {MODELS[self.model]} {FIXED} {arm}".split()
        tuned = [f"optimizer.lr={self.lr}", f"optimizer.betas.0={self.beta1}"]
        return [*own, *extra, *tuned, f"seed={self.seed}"]
