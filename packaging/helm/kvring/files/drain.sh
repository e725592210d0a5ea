# The sidecar's preStop hook. Its arguments are the taints that mark a node as going away.
# A pod that will be replaced leaves its peers alone: its pool file keeps the blocks, and a
# hand-over would evict theirs.
account=/var/run/secrets/kubernetes.io/serviceaccount

node_is_going_away() {
    [ $# -gt 0 ] || return 1
    host=$KUBERNETES_SERVICE_HOST
    case $host in *:*) host="[$host]" ;; esac
    # The token goes through a pipe, since any process on the node can read a command line.
    node=$(echo "Authorization: Bearer $(cat $account/token)" |
        curl --silent --show-error --fail --max-time 10 --retry 2 --noproxy '*' --header @- \
            --cacert $account/ca.crt \
            "https://$host:$KUBERNETES_SERVICE_PORT/api/v1/nodes/$NODE_NAME?pretty=false") ||
        { failed=1; return 1; }
    for taint; do
        case $node in *"\"key\":\"$taint\""*) return 0 ;; esac
    done
    return 1
}

failed=0
if node_is_going_away "$@"; then
    ipcctl drain --interval 1m --to peers ${DRAIN_LIMIT:+--limit "$DRAIN_LIMIT"} || failed=1
fi
# The stop would write these blocks too, but would not serve meanwhile.
if [ -n "${KVRING_SSD_DIR:-}" ]; then
    ipcctl drain --interval 1m --to ssd || failed=1
fi
# The pod stops either way. After a failure, its FailedPreStopHook event has the reason.
exit $failed
