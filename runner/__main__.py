import os

if __name__ == "__main__":
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or idle threads spin against the kernels
    try:
        from runner.cli import main
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    raise SystemExit(main())
