"""Images are decoded as Pillow decodes them, and prepared as transformers and timm prepare them."""

import base64
import json
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, PngImagePlugin

import torchd
from tests.support.real_models import library
from tests.support.text_models import assert_near, edit_json, encoded, opened, photo

AS_IT_IS = {"do_resize": False, "do_rescale": False, "do_normalize": False}


class ShowsPixels(torch.nn.Module):
    def forward(self, pixel_values):
        return {"image_embeds": pixel_values.flatten(1)}


class ShowsCorner(torch.nn.Module):
    """For images of any size: the size, and the first 40 by 40 pixels."""

    def forward(self, pixel_values):
        size = torch.tensor([[pixel_values.size(2), pixel_values.size(3)]])
        return {"image_embeds": torch.cat([size, pixel_values[:, :, :40, :40].flatten(1)], 1)}


@pytest.fixture
def folder(models, m):
    (models / m).mkdir()
    torch.jit.script(ShowsPixels()).save(models / m / "model.pt")
    return models / m


@pytest.fixture
def decoder(folder):
    torch.jit.script(ShowsCorner()).save(folder / "model.pt")
    edit_json(folder / "preprocessor_config.json", **AS_IT_IS)


def corner(image):
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
    return ShowsCorner()(pixels)["image_embeds"]


def with_alpha(image):
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(width, height, depth, colour, rows, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def scanlines(array):
    return b"".join(b"\0" + row.tobytes() for row in array if row.size)


def files():
    image = photo(1, (61, 47))
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        yield encoded(image, subsampling=subsampling)
    yield encoded(image, progressive=True)
    yield encoded(image, keep_rgb=True)
    yield encoded(image) + b"what a phone appends"
    yield encoded(image.convert("L"))
    inks = image.convert("CMYK").split()[:3]
    yield encoded(Image.merge("CMYK", [*inks, image.convert("L")]))
    for mode in ("1", "L", "P", "RGB"):
        yield encoded(image.convert(mode), "PNG")
    yield encoded(image.quantize(12), "PNG", transparency=3)
    yield encoded(with_alpha(image.copy()), "PNG")
    yield encoded(with_alpha(image.convert("L")), "PNG")
    deep = (np.array(image).astype(np.uint16) * 256 + 77).astype(">u2")
    yield png(61, 47, 16, 2, scanlines(deep))
    passes = (0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)
    parts = (np.array(image)[y::dy, x::dx] for y, dy, x, dx in (*passes, (1, 2, 0, 1)))
    yield png(61, 47, 8, 2, b"".join(map(scanlines, parts)), interlaced=True)
    yield encoded(image, "WEBP")
    yield encoded(with_alpha(image.copy()), "WEBP", lossless=True)
    yield encoded(image, "WEBP", save_all=True, append_images=[photo(0, image.size)])
    for format in ("JPEG", "PNG", "WEBP"):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[0x0112] = orientation
            exif.endian = "<>"[orientation % 2]
            yield encoded(image, format, exif=exif)
    yield encoded(image, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    chunks, data = PngImagePlugin.PngInfo(), exif.tobytes()
    chunks.add_text("Raw profile type exif", f"\nexif\n{len(data):8}\n{data.hex()}\n", zip=True)
    yield encoded(image, "PNG", pnginfo=chunks)
    plain = encoded(image, "PNG")
    for place in (33, -12):  # after the header, and before the end
        for chunk in (png_chunk(b"eXIf", data), png_chunk(b"prVt", bytes(2 << 20))):
            yield plain[:place] + chunk + plain[place:]


def test_each_mode_and_orientation_gives_pillows_pixels(decoder, ask):
    for number, file in enumerate(files()):
        got = ask("embed", image=file)["embedding"]
        assert got.tolist() == corner(opened(file)).tolist(), number


def test_grey_of_sixteen_bits_is_scaled_and_not_clipped_to_white(decoder, ask):
    grey = photo(0, (50, 50)).convert("L")
    file = encoded(Image.fromarray(np.array(grey).astype(np.uint16) * 257), "PNG")
    assert ask("embed", image=file)["embedding"].tolist() == corner(grey.convert("RGB")).tolist()


def test_an_image_may_be_bytes_a_path_base64_or_a_data_url(decoder, ask, tmp_path):
    file = encoded(photo(0, (50, 50)), "PNG")
    (tmp_path / "a.png").write_bytes(file)
    text = base64.b64encode(file).decode()
    forms = [file, tmp_path / "a.png", text, f"data:image/png;base64,{text}"]
    assert ask(image=forms)["embedding"].tolist() == corner(opened(file)).tolist() * 4


SIZES = [(640, 427), (427, 640), (301, 300), (40, 31), (19, 200)]
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("vit", {"size": 48}),
        ("vit", {"size": {"height": 30, "width": 50}, "resample": 0, "do_normalize": False}),
        ("vit", {"size": 48, "resample": 1, "rescale_factor": 0.01}),
        ("deit", {}),
        ("beit", {"size": 32}),
        ("siglip", {}),
        ("resnet", {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 64, **IMAGENET}),
        ("convnext", {}),
        ("clip", {"size": 37, "crop_size": 32}),
        ("clip", {"size": {"shortest_edge": 30}, "crop_size": {"height": 37, "width": 33}}),
        ("dinov2", {"image_processor_type": "BitImageProcessorFast", "size": 40, "crop_size": 35}),
        ("mobilenet_v2", {}),
    ],
)
def test_pixels_are_those_of_transformers_image_processor(folder, ask, model_type, settings):
    if settings.get("resample") == 1 and not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        pytest.skip("this PyTorch has no Lanczos filter")
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "preprocessor_config.json", do_resize=True, **settings)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    images = [encoded(photo(0, size)) for size in SIZES]
    expected = processor([opened(file) for file in images], return_tensors="pt")["pixel_values"]
    assert_near(ask("embed", image=images)["embedding"], expected.flatten(1), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": [3, 50, 50], "interpolation": "bilinear", "mean": [0.5] * 3},
        {"input_size": [3, 40, 56], "crop_pct": 0.9, "crop_mode": "squash"},
        {"input_size": [1, 28, 28], "crop_pct": 1.0, "mean": [0.1], "std": [0.3]},
    ],
)
def test_pixels_are_those_of_timms_transform_within_two_levels(folder, ask, settings):
    edit_json(folder / "config.json", architecture="resnet18", pretrained_cfg=settings)
    data = library("timm.data")
    transform = data.create_transform(**data.resolve_data_config(settings))
    mode = "L" if settings["input_size"][0] == 1 else "RGB"
    images = [encoded(photo(1, size)) for size in [*SIZES, (390, 844)]]
    expected = torch.stack([transform(opened(file).convert(mode)) for file in images]).flatten(1)
    levels = (ask("embed", image=images)["embedding"] - expected.numpy()) * 255 * 0.224
    assert np.abs(levels).max() < 2.01
    assert np.mean(np.abs(levels) > 0.01, axis=1).max() < 0.01


def with_size(jpeg, width, height):
    start = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:start] + struct.pack(">HH", height, width) + jpeg[start + 4 :]


def test_a_bad_image_is_refused_by_its_cause_and_its_place(folder, ask):
    edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 224})
    edit_json(folder / "preprocessor_config.json", do_center_crop=True, crop_size=8)
    jpeg, portable, webp = (encoded(photo(), format) for format in ("JPEG", "PNG", "WEBP"))
    flipped = bytearray(portable)
    flipped[5000] ^= 0xFF
    for bad, cause in [
        (jpeg[: len(jpeg) // 2], "JPEG file cannot be read: Premature end"),
        (portable[: len(portable) // 2], "PNG file cannot be read: it is cut off"),
        (bytes(flipped), "PNG file cannot be read"),
        (webp[: len(webp) // 2], "WebP file is damaged or cut off"),
        (with_size(jpeg, 20_000, 30_000), "20000 by 30000 pixels; the limit is 100000000"),
        (png(900_000, 900_000, 8, 2, b""), "900000 by 900000 pixels; the limit"),
        (encoded(Image.new("L", (1, 60_000))), "once it is resized"),
        (encoded(photo(), "GIF"), "not a JPEG, PNG or WebP"),
        (b"", "not a JPEG, PNG or WebP"),
        ("http://127.0.0.1:9/cat.jpg", "a URL, and torchd fetches none"),
        ("cat.jpg", "not the bytes of"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=f"input 'image.1': .*{cause}"):
            ask("embed", image=[jpeg, bad, jpeg])
    assert ask("embed", image=jpeg)["embedding"].shape == (1, 192)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "no image processor 'DetrImageProcessor'"),
        ({"do_pad": True}, "no step 'do_pad'"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "cannot resize or crop to"),
        ({"image_mean": "0.5"}, "preprocessor_config.json"),
    ],
)
def test_a_setting_that_torchd_lacks_is_named(folder, ask, settings, cause):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(torchd.InvalidArgumentError, match=cause):
        ask("embed", image=encoded(photo()))


def test_timms_nearest_interpolation_is_refused(folder, ask):
    settings = {"input_size": [3, 8, 8], "interpolation": "nearest"}
    edit_json(folder / "config.json", architecture="resnet18", pretrained_cfg=settings)
    with pytest.raises(torchd.InvalidArgumentError, match="no interpolation 'nearest'"):
        ask("embed", image=encoded(photo()))
