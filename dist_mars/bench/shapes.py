"""The parameter shapes of well-known models."""

Shapes = list[tuple[int, ...]]


def _block(width: int) -> Shapes:
    sizes: Shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [shape for size in sizes for shape in (size, size[:1])] + [(width,)] * 4


def gpt2(width: int, layers: int) -> Shapes:
    return [(50257, width), (1024, width), *_block(width) * layers, (width,), (width,)]


def vit_b() -> Shapes:
    stem: Shapes = [(1, 1, 768), (1, 197, 768), (768, 3, 16, 16), (768,)]
    return [*stem, *_block(768) * 12, (768,), (768,), (1000, 768), (1000,)]


def llama_7b() -> Shapes:
    layer: Shapes = [(4096, 4096)] * 4
    layer += [(11008, 4096), (11008, 4096), (4096, 11008), (4096,), (4096,)]
    return [(32000, 4096), *layer * 32, (4096,), (32000, 4096)]


def llama_1b() -> Shapes:
    layer: Shapes = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    layer += [(8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    return [(128256, 2048), *layer * 16, (2048,)]


def pairs(count: int, width: int) -> Shapes:
    return [(width, width), (width,)] * count


SHAPES: dict[str, Shapes] = {
    "gpt2-small": gpt2(768, 12),
    "gpt2-medium": gpt2(1024, 24),
    "gpt2-large": gpt2(1280, 36),
    "gpt2-xl": gpt2(1600, 48),
    "llama-1b": llama_1b(),
    "vit-b": vit_b(),
    "small-tensors": pairs(500, 64),
}
