---
- name: Prepare a host that the rehearsal has not
  when: doorstep_prepared is not defined
  block:
    - name: Look at the host
      ansible.builtin.import_tasks: look.yml

    - name: Install and configure
      ansible.builtin.include_tasks: prepare.yml

- name: Bring the running services up to date
  ansible.builtin.include_tasks: restart.yml
  when: doorstep_runs and not doorstep_stock_runs

# Beside a stock agent, only a takeover can start it again.
- name: Stop the agent that a failed takeover left standing by
  ansible.builtin.systemd_service:
    name: doorstep-agent.service
    state: stopped
    daemon_reload: true
  when: doorstep_runs and doorstep_stock_runs

- name: Take over from the stock agent
  when: doorstep_stock_service | length > 0 and (doorstep_stock_runs or not doorstep_runs)
  block:
    - name: Say what a real run would do
      ansible.builtin.debug:
        msg: Doorstep would take over from {{ doorstep_stock_unit }}
      changed_when: true
      when: ansible_check_mode

    # If Doorstep does not serve, the command itself gives the guests back.
    - name: Take over
      ansible.builtin.command: >-
        {{ doorstep_command }} takeover --wait {{ doorstep_wait | int }} {{ '--allow-loss' if doorstep_allow_loss | bool else '' }}
        --start {{ (doorstep_systemctl ~ ' start ' ~ doorstep_unit) | quote }}
        --stop {{ (doorstep_systemctl ~ ' disable --now ' ~ doorstep_stock_unit | quote) | quote }}
      changed_when: true

- name: Run Doorstep, now and at each boot
  ansible.builtin.systemd_service:
    name: "{{ doorstep_unit }}"
    enabled: true
    state: started
  when: not (ansible_check_mode and doorstep_changed)

- name: Keep a deployment tool or a package upgrade from starting the stock agent
  when: doorstep_stock_service | length > 0
  block:
    - name: Make the stock unit's folder
      ansible.builtin.file:
        path: "{{ doorstep_stock_guard | dirname }}"
        state: directory
        mode: "0755"

    - name: Give the stock unit a condition
      ansible.builtin.copy:
        dest: "{{ doorstep_stock_guard }}"
        content: |
          # Doorstep serves this host. Its rollback playbook removes this file.
          [Unit]
          ConditionPathExists=!{{ doorstep_folder }}
        mode: "0644"
      register: doorstep_guard

    - name: Have systemd read it  # noqa: no-handler
      ansible.builtin.systemd_service:
        daemon_reload: true
      when: doorstep_guard is changed

- name: Wait until the host is healthy
  ansible.builtin.command: "{{ doorstep_command }} status"
  register: doorstep_status
  until: doorstep_status.rc == 0
  retries: "{{ doorstep_wait | int // 2 }}"
  delay: 2
  changed_when: false
  check_mode: false
  when: not ansible_check_mode or (doorstep_runs and not doorstep_stock_runs)
