#!/usr/bin/env bash
# Two 5-class models, with 1 or 3 classes cloned from the second into the first.
# Usage: clone-tables.sh DATA BACKBONE TARGET_CLASSES SOURCE_CLASSES FOLDER
set -euo pipefail
data=$1 backbone=$2 target=$3 source=$4 folder=$5

for classes in "$target" "$source"; do
    cilbench run cifar100-cpu --strategy finetune --data "$data" --set backbone="$backbone" --set tasks=[5] \
        --set class_order="[$classes]" --set steps=400 --save-model --out "$folder/zoo"
done
for count in 1 3; do
    for exemplars in 0 20; do
        cilbench clone "$folder/zoo" --data "$data" --classes "$target,$(cut -d, -f1-$count <<<"$source")" --compare \
            --set steps=200 --set exemplars=$exemplars --out "$folder" --format json >"$folder/$count-$exemplars.json"
    done
done
