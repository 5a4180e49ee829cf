"""Run the README's job from a wheel, in a new environment with no extras.

    python tests/install/readme_job.py newest|oldest

`newest` lets pip choose the dependencies, and `oldest` holds each at the lowest version that pyproject.toml allows.
It downloads them and the README's model. The training command also runs on the null CUDA device, with --bf16. A run
file of five lines then trains a tiny model.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 1800
TINY_MODEL = """
import sys
sys.path.append(sys.argv[1])
import chats, pathlib
chats.chat_model(pathlib.Path("tiny"))
chats.write_chats(pathlib.Path("chats.jsonl"), chats.conversations(24))
"""


def oldest_versions():
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    requirements = re.findall(r'^ +"(.+?)"', listed, re.M)
    return ["{}=={}".format(*re.match(r"([\w.-]+)>=([\d.]+)", requirement).groups()) for requirement in requirements]


def readme_job():
    blocks = re.findall(r"^```bash\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    return next(block for block in blocks if "pretrain_gpt.py" in block)


def install(folder, pins):
    source, prefix = folder / "source", folder / "environment"
    shutil.copytree(ROOT / "megasp", source / "megasp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(prefix, with_pip=True, symlinks=True)
    pip = [prefix / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    subprocess.run([*pip, "install", "--no-compile", *folder.glob("megasp-*.whl"), *pins], check=True)
    return prefix


def run(script, folder, prefix):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    print(f"$ {script}", flush=True)
    options = {"cwd": folder, "env": environment, "timeout": TIMEOUT_SECONDS, "stdout": subprocess.PIPE, "text": True}
    done = subprocess.run(["bash", "-euc", script], stderr=subprocess.STDOUT, check=False, **options)
    print(done.stdout, flush=True)
    done.check_returncode()
    return done.stdout


def run_five_lines(work, prefix):
    """Run examples/run_files/chats_lora.yaml on a tiny model: unbroken, and then stopped halfway and started again."""
    text = (work / "examples/run_files/chats_lora.yaml").read_text()
    (work / "run.yaml").write_text(re.sub(r"^model: .*", "model: tiny", text, flags=re.M))
    (work / "tiny_model.py").write_text(TINY_MODEL)
    script = f"""python tiny_model.py '{ROOT}/tests'
        megasp train run.yaml --save runs/unbroken
        megasp train run.yaml --exit-interval 5
        megasp train run.yaml
        megasp generate --load runs/mine --prompt Hello --max-new-tokens 3
        megasp convert --load-dir runs/mine --save-dir runs/mine-hf --saver hf"""
    assert "starting at iteration 5" in run(script, work, prefix)
    last = [max((work / "runs" / name).glob("iter_*")) for name in ("unbroken", "mine")]
    unbroken, resumed = ([path.read_bytes() for path in sorted(save.glob("weight-*"))] for save in last)
    assert unbroken and resumed == unbroken
    assert (work / "runs/mine-hf/model.safetensors").is_file()


def main(versions):
    with tempfile.TemporaryDirectory() as name:
        prefix = install(Path(name), {"newest": [], "oldest": oldest_versions()}[versions])
        work = Path(name, "work")  # It has the README's files, but not the package.
        shutil.copytree(ROOT / "examples", work / "examples")
        shutil.copy(ROOT / "pretrain_gpt.py", work)
        (work / "book.txt").write_text("\n\n".join(topics.values()), "utf-8")
        run("pip list 2>/dev/null | grep -i -E '^(torch|tokenizers|numpy|pydantic|huggingface.hub) '", work, prefix)
        log = run(readme_job(), work, prefix)
        losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", log)]
        assert losses[-1] < losses[0] < 5, losses  # A model that was imported wrongly starts near 11.
        assert re.search(r"^Once upon a time\W+\w", log, re.M)
        run_five_lines(work, prefix)
        if sys.platform == "linux" and versions == "newest":
            ranks, flags = re.search(
                r"torchrun --nproc-per-node (\d+) pretrain_gpt.py (.*?[^\\])$", readme_job(), re.M | re.S
            ).groups()
            flags = flags.replace("runs/tuned", "runs/rehearsed")
            rehearsal = f"env -u CUDA_VISIBLE_DEVICES python '{ROOT}/tests/nullcuda/rehearse.py' --ranks {ranks}"
            assert "(on cuda)" in run(f"{rehearsal} -- {flags} --bf16", work, prefix)
    print(f"the README's job runs on the {versions} dependencies")


if __name__ == "__main__":
    main(*sys.argv[1:])
