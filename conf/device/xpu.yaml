kind: xpu # Kunlunxin, through Paddle
