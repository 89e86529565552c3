select dayname(day::date) as weekday, sum(flown)::bigint as flown, sum(late)::bigint as late
from {{ source('barca', 'by_day') }}
group by weekday
order by late desc
