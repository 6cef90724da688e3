#!/usr/bin/env bash
# Runs pipeline.py on YARN in cluster mode, and waits for it to end. The exit status is 0 if the
# job succeeded, 1 if it failed, and 2 if the arguments of this script are wrong.
set -euo pipefail

usage() {
    cat >&2 <<'END'
usage: submit.sh (--python PATH | --environment ARCHIVE) [OPTION...] -- TRAIN SCORE OUTPUT --label NAME

  --python PATH          A Python with orca and torch that is installed on every node.
  --environment ARCHIVE  A packed environment to use instead. It must contain bin/python.
  OPTION                 An option of spark-submit, such as --queue ml. It overrides this script's.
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

# YARN starts the driver through a shell, and would expand any `...` or {{...}} in the arguments.
# Encoding them in base64 keeps them as they are.
packed=$(printf '%s\0' "$@" | base64 | tr -d '\n')

# The driver needs extra memory, because its container also runs Python and Ray's head node.
# orca works out the extra memory of the executors itself.
exec "${SPARK_HOME:+$SPARK_HOME/bin/}spark-submit" --master yarn --deploy-mode cluster \
    --num-executors 2 --executor-cores 2 --executor-memory 2g --driver-memory 1g \
    --conf spark.driver.memoryOverhead=4g --conf spark.yarn.maxAppAttempts=2 \
    "${options[@]}" "$(dirname -- "$(realpath -- "$0")")/pipeline.py" --packed "$packed"
