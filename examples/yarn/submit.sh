#!/usr/bin/env bash
# Runs pipeline.py on YARN in cluster mode, and waits. Exits with 0 if it succeeded, with 1 if
# it failed, and with 2 if the arguments of this script are wrong.
set -euo pipefail

usage() {
    cat >&2 <<'END'
usage: submit.sh (--python PATH | --environment ARCHIVE) [OPTION...] -- TRAIN SCORE OUTPUT --label NAME

  --python PATH          a Python with orca and torch that every node has
  --environment ARCHIVE  or a packed one, with bin/python at its top
  OPTION                 spark-submit's own, which win over this script's: --queue ml
END
    exit 2
}

(($# >= 2)) || usage
case $1 in
    --python) options=(--conf "spark.pyspark.python=$2") ;;
    --environment)
        options=(--archives "$2#environment" --conf spark.pyspark.python=./environment/bin/python)
        ;;
    *) usage ;;
esac
shift 2
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
(($# >= 2)) || usage
shift

if [[ -z ${HADOOP_CONF_DIR:-}${YARN_CONF_DIR:-} ]]; then
    echo "submit.sh: set HADOOP_CONF_DIR to the folder that has yarn-site.xml." >&2
    exit 2
fi

# YARN starts the driver through a shell, and Spark's quoting for that leaves `...` and {{...}}
# to be expanded. In base64 there is nothing to expand.
packed=$(printf '%s\0' "$@" | base64 | tr -d '\n')

# The driver's container also holds Python and Ray's head. orca sizes the executors' itself.
exec "${SPARK_HOME:+$SPARK_HOME/bin/}spark-submit" --master yarn --deploy-mode cluster \
    --num-executors 2 --executor-cores 2 --executor-memory 2g --driver-memory 1g \
    --conf spark.driver.memoryOverhead=4g --conf spark.yarn.maxAppAttempts=2 \
    "${options[@]}" "$(dirname -- "$(realpath -- "$0")")/pipeline.py" --packed "$packed"
