import os

os.environ["UCX_NET_DEVICES"] = "lo"
