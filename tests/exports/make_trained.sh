#!/bin/sh
# Exports SmolLM2-135M-Instruct in fp16, int8 and int4 into the given folder, for `pytest -m export`.
# Install requirements.txt first, as it says. Exports that are already there are kept.
set -eu
folder=${1:?usage: make_trained.sh FOLDER}

export_as() {
    target="$folder/smollm2-$1"
    [ -d "$target" ] && return
    rm -rf "$target.partial"
    optimum-cli export openvino -m HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past \
        --weight-format "$@" "$target.partial"
    mv "$target.partial" "$target"
}

export_as fp16
export_as int8
export_as int4 --group-size 64 --ratio 1.0
