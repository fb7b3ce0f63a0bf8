def check_hip_availability() -> bool:
    return False
