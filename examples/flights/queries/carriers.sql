select
    name,
    sum(flights)::bigint as flights,
    sum(cancelled)::bigint as cancelled,
    round(100 * sum(late) / sum(arrived), 1) as late_percent,
    round(sum(delay_minutes) / sum(arrived), 1) as mean_delay,
    first(month order by late / nullif(arrived, 0) desc nulls last, month) as worst_month
from months
join airlines using (carrier)
group by name
order by late_percent desc, name
